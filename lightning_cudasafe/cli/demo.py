def demo() -> None:
    """Crash a small model, on CUDA if there is one, and print the report."""
    from .._demo import run_demo

    run_demo()
