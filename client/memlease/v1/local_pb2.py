from memlease_common.v1.local_pb2 import *
