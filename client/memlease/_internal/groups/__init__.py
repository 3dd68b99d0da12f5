"""Groups. Private, but for `Group`.

The ranks of a node meet on a `page`, a file in the runtime directory that `folder` finds and
removes. `member` is one rank's part in that. With a coordinator, each node also has a relay: a
process that sits on the page too, and speaks for all of its ranks in the words of `protocol`.
`launchers` and `discovery` give `Group.from_env` its rank and its coordinator.
`barrier` is MegEngine's `group_barrier`, which needs none of that.
"""
