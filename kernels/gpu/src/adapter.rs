//! The machine's GPUs.

use crate::free_memory::free_bytes;

/// The kind of an adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// A GPU with memory of its own.
    Discrete,
    /// A GPU that shares the machine's memory.
    Integrated,
    /// A software renderer on the CPU. Its speed says nothing about any GPU's.
    Software,
}

/// The optional features that kernels use where an adapter has them. The default is none of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Features {
    /// Subgroup operations, which sum across threads without shared memory.
    pub subgroups: bool,
    /// The f16 type, for reading the cache. Arithmetic is f32 either way.
    pub f16: bool,
    /// Dot products of four bytes (DP4a). wgpu emulates them where the driver has none.
    pub packed_dot: bool,
}

/// What is known of an adapter before it is opened.
#[derive(Clone, Debug)]
pub struct Info {
    /// The adapter's name, as its driver gives it.
    pub name: String,
    /// The kind of adapter.
    pub kind: Kind,
    /// The API, and the driver's name and version.
    pub driver: String,
    /// The optional features that the adapter has.
    pub features: Features,
    /// The memory that no program was using when the adapter was listed, if the driver reports it.
    pub free_bytes: Option<u64>,
}

impl Info {
    /// Whether the adapter's memory is the machine's main memory.
    pub fn is_shared(&self) -> bool {
        self.kind != Kind::Discrete
    }
}

/// A GPU that is not open yet.
#[derive(Clone, Debug)]
pub struct Adapter {
    pub(crate) raw: wgpu::Adapter,
    /// The adapter's description.
    pub info: Info,
}

/// Returns false if the machine certainly has no GPU. This costs nothing, whereas [`adapters`]
/// loads every driver that is installed, and a software driver brings a whole compiler.
pub fn may_have_gpu() -> bool {
    let devices = ["/dev/dri", "/dev/nvidiactl", "/dev/dxg"];
    !cfg!(target_os = "linux") || devices.iter().any(|path| std::path::Path::new(path).exists())
}

/// Lists every adapter, discrete ones first and software ones last. Without a driver the list is
/// empty.
pub fn adapters() -> Vec<Adapter> {
    // WSL's Vulkan driver claims no conformance. Like any other, it must pass the start-up check.
    let flags = wgpu::InstanceFlags::ALLOW_UNDERLYING_NONCOMPLIANT_ADAPTER;
    let plain = wgpu::InstanceDescriptor::new_without_display_handle();
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor { flags, ..plain });
    let mut all = Vec::<Adapter>::new();
    // Windows lists a GPU under both of its APIs. Vulkan comes first, since only it reports free
    // memory.
    for api in [wgpu::Backends::VULKAN, wgpu::Backends::METAL, wgpu::Backends::DX12] {
        let model = |raw: &wgpu::Adapter| (raw.get_info().vendor, raw.get_info().device);
        let mut listed = pollster::block_on(instance.enumerate_adapters(api));
        listed.retain(|raw| all.iter().all(|known| model(&known.raw) != model(raw)));
        all.extend(listed.into_iter().map(Adapter::new));
    }
    all.sort_by_key(|adapter| adapter.info.kind);
    all
}

impl Adapter {
    fn new(raw: wgpu::Adapter) -> Self {
        let wgpu::AdapterInfo { name, device_type, backend, driver, driver_info, .. } =
            raw.get_info();
        let info = Info {
            name,
            kind: match device_type {
                wgpu::DeviceType::DiscreteGpu => Kind::Discrete,
                wgpu::DeviceType::Cpu => Kind::Software,
                _ => Kind::Integrated,
            },
            driver: format!("{backend} {driver} {driver_info}").trim_end().to_owned(),
            features: Features {
                subgroups: raw.features().contains(wgpu::Features::SUBGROUP),
                f16: raw.features().contains(wgpu::Features::SHADER_F16),
                packed_dot: true,
            },
            free_bytes: free_bytes(&raw),
        };
        Self { raw, info }
    }
}
