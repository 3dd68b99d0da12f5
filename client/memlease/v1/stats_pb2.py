from memlease_common.v1.stats_pb2 import *
