/* A panic aborts, so nothing reads the tables for unwinding. They would be a sixth of the program. */
SECTIONS { /DISCARD/ : { *(.eh_frame .gcc_except_table .gcc_except_table.*) } } INSERT AFTER .text;
