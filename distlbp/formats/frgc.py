from distlbp.formats.distribution import read_frgc as read_frgc
