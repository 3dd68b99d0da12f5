"""The adapter for NumPy and CuPy.

`managed` has the objects that stand for a program's arrays. `backend` allocates and copies arrays.
"""
