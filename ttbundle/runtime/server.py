"""`python -m ttbundle.runtime.server` is `vllm serve`, inside the installed environment."""

from ttbundle.runtime.engine.serve import main

if __name__ == "__main__":
    main()
