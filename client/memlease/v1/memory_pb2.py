from memlease_common.v1.memory_pb2 import *
