# A 512-byte BIOS guest. It fills PAGES pages, then rewrites RATE of them on every
# timer tick (20 Hz) and prints a hex counter on COM1 once a second. Each page holds
# the number of the pass that wrote it, so a page lost in migration prints "!".
        .set BASE, 0x200000
        .macro put port, byte
        mov $\byte, %al
        out %al, $\port
        .endm
        .globl _start
        .code16
_start: cli
        xor %ax, %ax
        mov %ax, %ds
        put 0x92, 2                     # A20
        lgdt gdtr
        lidt idtr
        mov %cr0, %eax
        or $1, %al
        mov %eax, %cr0
        ljmp $8, $flat
        .code32
flat:   mov $16, %ax
        mov %ax, %ds
        mov %ax, %ss
        put 0x21, 0xfe                  # only the timer may interrupt
        put 0x43, 0x34                  # timer divisor 0xe90b: 20 Hz
        put 0x40, 0x0b
        put 0x40, 0xe9
        mov $BASE + PAGES * 4096, %edi
        rdtsc                           # no two guests get the same bytes
        or $1, %eax
fill:   imul $1664525, %eax             # noise, so that nothing can be compressed
        add $1013904223, %eax
        mov %eax, %edx
        shr $16, %edx
        xor %eax, %edx
        sub $4, %edi
        mov %edx, (%edi)
        test $4095, %edi
        jnz fill
        movl $1, (%edi)
        cmp $BASE, %edi
        jne fill
        mov $1, %ebp                    # pass number
        xor %esi, %esi                  # seconds
        mov $1, %bl                     # ticks until the next line
idle:   mov $0x7c00, %esp
        sti
        hlt
        jmp idle
tick:   put 0x20, 0x20
        # Flipping CR0.WP flushes the TLB. Before 9.0, QEMU's emulation misses writes
        # through an entry that outlives a pass of a migration. KVM has no such fault.
        mov %cr0, %eax
        xor $0x10000, %eax
        mov %eax, %cr0
        mov $0x3f8, %dx
        mov $RATE, %ecx
        jecxz report
dirty:  cmp %ebp, (%edi)
        je 1f
        mov $'!', %al
        out %al, %dx
1:      lea 1(%ebp), %eax
        mov %eax, (%edi)
        add $4096, %edi
        cmp $BASE + PAGES * 4096, %edi
        jne 2f
        mov $BASE, %edi
        inc %ebp
2:      loop dirty
report: dec %bl
        jnz idle
        mov $20, %bl
        inc %esi
        mov $8, %cl
digit:  rol $4, %esi
        mov %esi, %eax
        and $15, %eax
        mov hex(%eax), %al
        out %al, %dx
        loop digit
        mov $'\n', %al
        out %al, %dx
        jmp idle
hex:    .ascii "0123456789abcdef"
gdt:    .quad 0, 0x00cf9b000000ffff, 0x00cf93000000ffff
gate:   .word tick, 8, 0x8e00, 0        # vector 8, where the BIOS leaves IRQ 0
gdtr:   .word 23
        .long gdt
idtr:   .word 71
        .long gate - 64
        .org 510
        .word 0xaa55
