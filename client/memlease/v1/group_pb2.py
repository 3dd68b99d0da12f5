from memlease_common.v1.group_pb2 import *
