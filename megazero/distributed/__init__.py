"""Who talks to whom. The only package that calls torch.distributed, or knows a global rank."""
