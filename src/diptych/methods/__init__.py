"""One package per method family. They do not import each other."""
