from memlease_common.v1.region_pb2 import *
