mod drain;
mod libvirt;
mod lifecycle;
