from memlease_common.v1.barrier_pb2 import *
