"""Check the ops that can assert in the run itself: a witness copies their operands, and strict mode waits for them."""
