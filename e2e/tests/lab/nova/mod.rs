mod drain;
mod ha;
mod libvirt;
mod lifecycle;
