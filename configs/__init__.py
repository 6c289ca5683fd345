"""The shipped configs. Installed, this folder is `ntjax.configs`."""
