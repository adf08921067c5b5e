SECTIONS {
  /* The kernel maps 64 KiB of a program around each page that is used. Code that many gateways never
     run therefore lies together, part by part, and takes no memory until its part is switched on.
     A pattern matches a module's or a crate's name in a mangled symbol. One that matches nothing,
     or too much, only costs memory. */
  .text.optional : {
    *(.text.*7ampgate4site* .text.*_$LT$ampgate..site..* .text.*6daemon4site* .text.*openraft*)
    *(.text.*7ampgate6broker* .text.*_$LT$ampgate..broker..* .text.*rmqtt_codec*)
    *(.text.*4wire7command* .text.*7control9set_point* .text.*7control14write_sequence*)
    *(.text.*7ampgate14home_assistant* .text.*6daemon4home*)
    *(.text.*6status4http* .text.*6status7history* .text.*hyper* .text.*_ZN4http* .text.*httparse*)
    *(.text.*rustls6server* .text.*_$LT$rustls..server..* .text.*client..tls12..*)
    *(.text.*jobs..Worker$GT$* .text.*minisign* .text.*rcgen* .text.*yasna*)
    *(.text.*7ampgate7receive* .text.*7ampgate7history* .text.*7ampgate3sim*)
    *(.text.*3cli6doctor* .text.*6import* .text.*chardetng* .text.*11encoding_rs7variant*)
    *(.text.*serde_json5value2de* .text.*_$LT$serde_json..value..de..* .text.*help_template*)
    *(.text.*12backtrace_rs* .text.*libunwind* .text._RNv*5gimli4read[0-9]*)
    /* A short slice is sorted by insertion, without these. */
    *(.text.*4sort6stable* .text.*4sort8unstable* .text.*4sort6shared5pivot* .text.*9smallsort*sort?_*)
  }

  /* A panic aborts, so nothing reads the tables for unwinding. They would be a sixth of the program. */
  /DISCARD/ : { *(.eh_frame .gcc_except_table .gcc_except_table.*) }
} INSERT AFTER .text;
