import gc

if __name__ == "__main__":
    gc.disable()  # Importing JAX makes many objects and no garbage.
    from ntjax.cli import main

    main()
