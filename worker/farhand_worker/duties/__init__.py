"""One small loop for each of a worker's duties. `daemon` starts them all."""
