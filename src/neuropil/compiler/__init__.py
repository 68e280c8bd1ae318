"""From a traced net to a plan of kernels. `pipeline` lists the passes in order."""
