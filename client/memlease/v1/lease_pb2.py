from memlease_common.v1.lease_pb2 import *
