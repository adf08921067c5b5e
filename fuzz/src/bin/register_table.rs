#![no_main]

ampgate_fuzz::target!(ampgate::fuzz::REGISTER_TABLE);
