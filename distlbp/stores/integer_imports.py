from distlbp.stores.features import in_form_of as in_form_of
