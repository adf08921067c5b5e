#![no_main]

ampgate_fuzz::target!(ampgate::fuzz::JSON_LINES);
