"""The module paths that pickles of release 0.2.0 name. Nothing else imports them."""
