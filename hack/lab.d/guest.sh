# shellcheck shell=bash disable=SC2154
# Tiny guests. Each appends a counter to shared/NAME.serial every second, and "!" if it finds a page damaged.
#
#   DISK      nbd (the default; served by the hub), shared (a file in the common folder) or local
#   RAM       its memory in MiB, if more than it uses
#   DOMAIN    more XML for its definition
#   OS        more XML for its <os>
#   DEVICES   more XML for its devices
#   START     no, to leave it stopped

# assemble_guest PATH MIB DIRTY_MIB_PER_S
assemble_guest() {
    # Thirteen pages on each of twenty ticks make a MiB.
    as --32 --defsym PAGES=$(($2 * 256)) --defsym RATE=$(($3 * 13)) "$repo/hack/lab.d/guest.S" -o "$1.o"
    ld -m elf_i386 -Ttext 0x7c00 --oformat binary "$1.o" -o "$1"
    rm "$1.o"
    truncate -s 1M "$1"
}

guest() {
    local host=$1 name=$2 mib=${3:-32} rate=${4:-1} shared=/var/lib/libvirt/shared disk
    local image=$lab/shared/$name.img
    [[ $name =~ ^[A-Za-z0-9._-]+$ ]] || die "a lab guest's name is letters, digits, dots, hyphens and underscores"
    [[ $mib =~ ^[1-9][0-9]*$ && $rate =~ ^(0|[1-9][0-9]*)$ ]] || die "MIB and DIRTY_MIB_PER_S are whole numbers"
    [[ ! -e $image ]] || die "there is a guest $name already"

    assemble_guest "$image" "$mib" "$rate"
    case ${DISK:-nbd} in
    nbd)
        # libvirt 9.0 drops the I/O errors of an export that has no name.
        on hub qemu-nbd --fork --persistent --shared 0 --format raw --export-name disk --socket "$shared/$name.sock" \
            --pid-file "$shared/$name.pid" "$shared/$name.img" </dev/null &>>"$lab/nbd.log"
        disk="type='network'><source protocol='nbd' name='disk'><host transport='unix' socket='$shared/$name.sock'/></source>"
        ;;
    shared) disk="type='file'><source file='$shared/$name.img'/>" ;;
    local)
        cp "$image" "$lab/$host/var/lib/libvirt/images"
        disk="type='file'><source file='/var/lib/libvirt/images/$name.img'/>"
        ;;
    *) die "DISK is nbd, shared or local" ;;
    esac

    on "$host" virsh -q define /dev/stdin <<END
<domain type='qemu'>
  <name>$name</name>
  <memory unit='MiB'>${RAM:-$((mib + 4))}</memory>
  ${DOMAIN:-}
  <os><type arch='x86_64' machine='pc'>hvm</type>${OS:-}</os>
  <features><acpi/></features>
  <devices>
    <disk $disk<driver type='raw'/><target dev='vda'/></disk>
    <serial type='file'><source path='$shared/$name.serial' append='on'/></serial>
    <controller type='usb' model='none'/>
    <memballoon model='none'/>
    ${DEVICES:-}
  </devices>
</domain>
END
    [[ ${START:-} == no ]] || on "$host" virsh -q start "$name"
}
