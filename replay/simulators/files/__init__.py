"""The simulator of file tools and a shell, on a file tree that traces showed in part."""
