"""Storage for `torch.distributed.checkpoint`, in the daemon's host memory and in a folder.

Each rank stores its shard of a save as one buffer, and later as one file. Both appear atomically,
and their names say which save they belong to. A save is therefore whole exactly when each of its
shards exists somewhere, and there is no commit record that could disagree.

writer, reader  the two public classes
staging         the copy that `async_save` makes before it returns
filling         copies stored items into the state that is being loaded
copier          the process that copies shards from memory to the folder
storage         the saves of one name, in one node's memory and in the folder
shards          what a shard contains, and its file
ranks           the ranks that take part in a save or a load
"""
