package rdmacore

// A driver is the kernel's driver of a device, by its name in Linux.
type driver string

const (
	driverUnknown driver = ""

	driverBnxtRE driver = "bnxt_re"    // Broadcom
	driverCXGB4  driver = "cxgb4"      // Chelsio
	driverEFA    driver = "efa"        // Amazon
	driverERDMA  driver = "erdma"      // Alibaba
	driverHFI1   driver = "hfi1"       // Omni-Path
	driverHNS    driver = "hns"        // HiSilicon
	driverIRDMA  driver = "irdma"      // Intel Ethernet
	driverMANA   driver = "mana"       // Microsoft Azure
	driverMLX4   driver = "mlx4"       // ConnectX to ConnectX-3
	driverMLX5   driver = "mlx5"       // Connect-IB, ConnectX-4 and later, BlueField
	driverMTHCA  driver = "mthca"      // InfiniHost
	driverPVRDMA driver = "vmw_pvrdma" // VMware
	driverQEDR   driver = "qedr"       // Marvell FastLinQ
	driverQIB    driver = "qib"        // TrueScale
	driverRXE    driver = "rxe"        // Linux's software RoCE
	driverSIW    driver = "siw"        // Linux's software iWARP
)

// driverOf identifies a driver by the vendor and the part that ibv_query_device
// reports. A device's name would not do, because udev and administrators rename
// devices. An adapter's PCI vendor and device numbers give the same answer.
func driverOf(vendor, part uint32) driver {
	// Drivers of InfiniBand adapters report the vendor's IEEE number, and the others
	// report its PCI number.
	switch vendor {
	case 0x0002c9, 0x15b3:
		return mellanoxDriver(part)
	case 0x001175:
		return ifOmniPath(part, driverQIB)
	case 0x8086:
		return ifOmniPath(part, driverIRDMA)
	case 0x1077:
		if part == 0x7220 || part == 0x7322 {
			return driverQIB
		}
		return driverQEDR
	case 0x14e4:
		return driverBnxtRE
	case 0x1425:
		return driverCXGB4
	case 0x1d0f:
		return driverEFA
	case 0x1ded:
		return driverERDMA
	case 0x19e5:
		return driverHNS
	case 0x1414, 0: // in Linux 6.12 mana reports no vendor, and no other driver does that
		return driverMANA
	case 0x15ad:
		return driverPVRDMA
	case 0xffffff:
		return driverRXE
	case 0x626d74:
		return driverSIW
	}
	// hfi1 takes the vendor from the adapter's GUID, so it changes with the maker.
	return ifOmniPath(part, driverUnknown)
}

// ifOmniPath returns driverHFI1 for an Omni-Path part, and otherwise for any other.
func ifOmniPath(part uint32, otherwise driver) driver {
	if part == 0x24f0 || part == 0x24f1 {
		return driverHFI1
	}
	return otherwise
}

// mellanoxDriver lists the parts of the older drivers, since only mlx5 gains new ones.
func mellanoxDriver(part uint32) driver {
	switch {
	case part >= 0x5a44 && part <= 0x6282:
		return driverMTHCA
	case part >= 0x1002 && part <= 0x1010, part >= 0x6340 && part <= 0x676e:
		return driverMLX4
	}
	return driverMLX5
}
