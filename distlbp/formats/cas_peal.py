from distlbp.formats.distribution import read_cas_peal as read_cas_peal
