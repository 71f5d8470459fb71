"""The ops that let time pass through by carrying a state from each chunk to the next."""
