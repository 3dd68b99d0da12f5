"""Words and limits that the client and the daemon both use. Private."""
