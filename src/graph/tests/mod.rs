mod keys;
mod schedule;
