"""The `tf-memsave` command."""
