"""Where bytes really live. A back end's methods block, and know nothing of leases or names."""
