mod backups;
mod shared_ip;
mod stacks;
