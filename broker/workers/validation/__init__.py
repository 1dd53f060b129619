"""What a source gives, checked and made fit to leave its worker."""
