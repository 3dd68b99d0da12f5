"""Outlasting the daemon's process. Memory lives for as long as a descriptor of it does.

catalogue   SQLite, which holds the books' records
scribe      keeps it up to date, and reads it at the start
keeper      systemd or a supervisor, which holds the descriptors
supervisor  the parent process of --supervise
absentees   the leases that have yet to come back
"""
