#![no_main]

ampgate_fuzz::target!(ampgate::fuzz::HISTORY_REQUEST);
