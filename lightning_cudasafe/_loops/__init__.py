"""The only code that knows a training framework. Each folder gives a LoopState and a StepRunner."""
