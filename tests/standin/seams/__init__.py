"""Each module has an `install(spec)`, to run just before the library of its name is imported."""
