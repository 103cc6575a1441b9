"""vLLM behind the engine contract, through calls that vLLM 0.26 and 0.35 both have."""
