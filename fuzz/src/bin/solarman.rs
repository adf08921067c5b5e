#![no_main]

ampgate_fuzz::target!(ampgate::fuzz::SOLARMAN);
