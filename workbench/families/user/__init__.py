"""A user's own kernel file as a family. The file is imported only in workers."""
