"""fusedjax inside other libraries' trainers. Each module here imports the library it serves."""
