"""Limits on what a file may claim, far above real use, so that a bad one is refused quickly."""

MIB = 2**20

HEADER_BYTES = 64 * 1024  # of one .npy header
MEMBERS = 10_000  # arrays in an archive or an HDF5 file
DIRECTORY_BYTES = 4 * MIB  # of an archive's list of members
ROW_BYTES = 256 * MIB  # of one row of one array, and of one HDF5 chunk
ROWS = 100_000_000  # chosen for one run
CLASSES = 100_000  # distinct text labels
LINE_BYTES = 16 * MIB  # of one record of a table
COLUMNS = 200_000
IMAGE_PIXELS = 64_000_000
STREAM_ROWS = 1_000_000  # taken from a dataset that does not know its length
STREAM_BYTES = 8192 * MIB  # likewise
