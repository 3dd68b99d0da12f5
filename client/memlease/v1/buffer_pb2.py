from memlease_common.v1.buffer_pb2 import *
