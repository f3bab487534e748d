//! The registers and the stack of a running thread, from the kernel's timer interrupt. The thread is
//! neither stopped nor signalled.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use aya_obj::generated::perf_event_sample_format::*;
use aya_obj::generated::perf_event_type::*;
use aya_obj::generated::{perf_event_attr, perf_event_mmap_page, perf_sw_ids, perf_type_id};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use crate::elf;

/// The frame pointer, the stack pointer and the program counter, which come in this order.
const REGISTERS: u64 =
    if cfg!(target_arch = "aarch64") { 1 << 29 | 1 << 31 | 1 << 32 } else { 0b111 << 6 };
/// Room for two samples of the largest size.
const RING_BYTES: usize = 128 << 10;
const FD_CLOEXEC: u64 = 8;
/// `PERF_EVENT_IOC_PERIOD`.
const SET_PERIOD: libc::Ioctl = 0x4008_2404;

/// Where a thread was in its own code. During a system call, that is where it made the call.
pub(super) struct Sample {
    /// The CPU time that it stands for.
    pub cpu_ns: u64,
    pub top: elf::Frame,
    /// From the stack pointer up.
    pub stack: Vec<u8>,
}

/// Takes a sample each time that one thread has used a period of CPU time.
pub(super) struct Sampler {
    event: OwnedFd,
    /// The kernel's page of positions, and then the ring.
    map: *mut perf_event_mmap_page,
    period_ns: u64,
    /// Samples for which the ring had no room.
    pub lost: u64,
}

impl Sampler {
    pub fn open(tid: u32, period_ns: u64, stack_bytes: u32) -> io::Result<Self> {
        // SAFETY: it is plain data.
        let mut wanted: perf_event_attr = unsafe { std::mem::zeroed() };
        wanted.size = size_of::<perf_event_attr>() as u32;
        wanted.type_ = perf_type_id::PERF_TYPE_SOFTWARE as u32;
        wanted.config = perf_sw_ids::PERF_COUNT_SW_CPU_CLOCK as u64;
        wanted.sample_type = PERF_SAMPLE_REGS_USER as u64 | PERF_SAMPLE_STACK_USER as u64;
        (wanted.sample_regs_user, wanted.sample_stack_user) = (REGISTERS, stack_bytes);
        wanted.__bindgen_anon_1.sample_period = period_ns;
        wanted.__bindgen_anon_2.wakeup_events = 1;
        let (any_cpu, no_group, both) = (-1, -1, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the attributes outlive the call, and the descriptor and the mapping are new.
        unsafe {
            let call = libc::SYS_perf_event_open;
            let event = match libc::syscall(call, &wanted, tid, any_cpu, no_group, FD_CLOEXEC) {
                ..0 => return Err(io::Error::last_os_error()),
                descriptor => OwnedFd::from_raw_fd(descriptor as i32),
            };
            let map = mmap(std::ptr::null_mut(), map_bytes(), both, MapFlags::SHARED, &event, 0)?;
            Ok(Self { event, map: map.cast(), period_ns, lost: 0 })
        }
    }

    pub fn set_period(&mut self, period_ns: u64) {
        // SAFETY: the command reads one number.
        if unsafe { libc::ioctl(self.event.as_raw_fd(), SET_PERIOD, &period_ns) } == 0 {
            self.period_ns = period_ns;
        }
    }

    /// The next sample, if one comes in time.
    pub fn wait(&mut self, patience: Duration) -> Option<Sample> {
        let patience = patience.try_into().ok();
        poll(&mut [PollFd::new(&self.event, PollFlags::IN)], patience.as_ref()).ok()?;
        self.take()
    }

    /// The oldest sample that is waiting.
    pub fn take(&mut self) -> Option<Sample> {
        loop {
            let (kind, body) = self.record()?;
            if kind == PERF_RECORD_LOST as u32 {
                self.lost += word(&body, 1).unwrap_or(0);
            } else if kind == PERF_RECORD_SAMPLE as u32
                && let Some(sample) = parse(body, self.period_ns)
            {
                return Some(sample);
            }
        }
    }

    fn record(&mut self) -> Option<(u32, Vec<u8>)> {
        // SAFETY: both are aligned words of the mapping, which the kernel uses atomically too.
        let (head, tail) = unsafe {
            let (head, tail) = (&raw mut (*self.map).data_head, &raw mut (*self.map).data_tail);
            (AtomicU64::from_ptr(head), AtomicU64::from_ptr(tail))
        };
        let start = tail.load(Ordering::Relaxed);
        if head.load(Ordering::Acquire) == start {
            return None;
        }
        let [kind, sizes]: [u32; 2] = bytemuck::pod_read_unaligned(&self.copy(start, 8));
        let length = (sizes >> 16) as usize;
        let body = self.copy(start + 8, length.checked_sub(8)?);
        tail.store(start + length as u64, Ordering::Release);
        Some((kind, body))
    }

    fn copy(&self, position: u64, length: usize) -> Vec<u8> {
        let offset = position as usize % RING_BYTES;
        let before_end = length.min(RING_BYTES - offset);
        // SAFETY: a record is shorter than the ring, and the kernel leaves it alone until the tail
        // has passed it.
        unsafe {
            let ring = self.map.cast::<u8>().add(rustix::param::page_size());
            let first = std::slice::from_raw_parts(ring.add(offset), before_end);
            [first, std::slice::from_raw_parts(ring, length - before_end)].concat()
        }
    }
}

impl AsFd for Sampler {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}

impl Drop for Sampler {
    fn drop(&mut self) {
        // SAFETY: nothing borrows from the mapping.
        let _ = unsafe { munmap(self.map.cast(), map_bytes()) };
    }
}

fn map_bytes() -> usize {
    rustix::param::page_size() + RING_BYTES
}

fn word(bytes: &[u8], index: usize) -> Option<u64> {
    Some(u64::from_ne_bytes(*bytes.get(index * 8..)?.first_chunk()?))
}

/// From the words `ABI FP SP PC SIZE`, that many bytes of stack, and how many of those are real.
fn parse(mut body: Vec<u8>, cpu_ns: u64) -> Option<Sample> {
    word(&body, 0).filter(|&abi| abi != 0)?;
    let [frame_pointer, stack_pointer, counter, size] = [1, 2, 3, 4].map(|it| word(&body, it));
    let filled = word(&body, 5 + size? as usize / 8).unwrap_or(0).min(size?);
    body.truncate(5 * 8 + filled as usize);
    let top = elf::Frame {
        return_address: counter?.checked_add(1)?,
        stack_pointer: stack_pointer?,
        frame_pointer: frame_pointer?,
    };
    Some(Sample { cpu_ns, top, stack: body.split_off(5 * 8) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_filled_part_of_a_stack_is_kept() {
        let sample = |words: &[u64]| parse(bytemuck::cast_slice(words).into(), 1);
        let Sample { top, stack, .. } = sample(&[2, 10, 20, 30, 16, 7, 99, 8]).unwrap();
        assert_eq!((top.frame_pointer, top.stack_pointer, top.return_address), (10, 20, 31));
        assert_eq!(stack, 7u64.to_ne_bytes());
        assert!(sample(&[2, 10, 20, 30, 0]).unwrap().stack.is_empty());
        assert!(sample(&[0, 0]).is_none(), "a thread with no registers of its own");
    }
}
