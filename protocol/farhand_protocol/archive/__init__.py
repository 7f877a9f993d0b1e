"""A folder's files as a tar stream, cut into chunks that are compressed one by one."""
