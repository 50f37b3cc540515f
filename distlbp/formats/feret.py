from distlbp.formats.distribution import read_feret as read_feret
