"""Large model support (LMS), which swaps arrays out and in by a plan.

`swapper` records each step and starts the swaps. `plan` turns a recorded step into a plan.
"""
