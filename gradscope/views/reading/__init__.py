"""What a result holds, read in bounded memory and in the user's terms."""
