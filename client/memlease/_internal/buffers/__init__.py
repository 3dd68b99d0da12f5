"""Buffers, and the frameworks' `arrays` over them or over a block. Private, but for `Buffer`.

`sharing` is `put` and `get`. It lays `values` out and reaches their memory through `views`.
`handoff` sends one by reference, and names its possible `receivers`. A `draft` is unpublished.
"""
